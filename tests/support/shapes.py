"""One conversation in every shape that holds all of it."""

import json

SYSTEM, REQUEST, ANSWER = "You run a library.", "Is Émile in?", "Yes, on shelf 3."
ARGUMENTS, RESULT = {"title": "Émile", "copies": 1}, {"shelf": 3}
SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
FUNCTION = {"name": "find_book", "description": "Look a book up", "parameters": SCHEMA}
TOOL, CALL = (
    {"type": "function", "function": FUNCTION},
    {"name": "find_book", "arguments": ARGUMENTS},
)
ENCODED_CALL, FOUND = CALL | {"arguments": json.dumps(ARGUMENTS)}, json.dumps(RESULT)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared_gpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


MESSAGES = [
    turn("system", SYSTEM),
    turn("user", REQUEST),
    turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    turn("tool", FOUND),
    turn("assistant", ANSWER),
]
_HERMES_SYSTEM = (
    f"{SYSTEM} Its functions are within <tools> </tools> tags.\n<tools>\n{[TOOL]}\n</tools>\n"
    "For each function call return an object:\n<tool_call>\n{'name': <name>}\n</tool_call>"
)
_TOOLACE_TOOL = FUNCTION | {"parameters": SCHEMA | {"type": "dict"}, "required": None}


def toolace(tools, calls, results="[]"):
    return {
        "system": f"{SYSTEM}\nHere is a list of functions in JSON format that you can invoke:\n"
        f"{json.dumps(tools)}. \nShould you decide to return the function call(s), use brackets."
        "\n\nNO other text MUST be included. \n",
        "conversations": shared_gpt(
            ("user", REQUEST), ("assistant", calls), ("tool", results), ("assistant", ANSWER)
        ),
    }


def glaive(call):
    return {
        "system": f"SYSTEM: {SYSTEM} -\n{json.dumps(FUNCTION, indent=4)}\n",
        "chat": f"USER: {REQUEST}\n\n\nASSISTANT: {call} <|endoftext|>\n\n\n"
        f"FUNCTION RESPONSE: {FOUND}\n\n\nASSISTANT: {ANSWER} <|endoftext|>\n\n",
    }


def hermes(calls):
    result = json.dumps({"name": "find_book", "content": RESULT})
    return {
        "conversations": shared_gpt(
            ("system", _HERMES_SYSTEM),
            ("human", REQUEST),
            ("gpt", calls),
            ("tool", f"<tool_response>\n{result}\n</tool_response>\n"),
            ("gpt", ANSWER),
        )
    }


def _with_call(**fields):
    return [*MESSAGES[:2], turn("assistant", None, **fields), *MESSAGES[3:]]


WHOLE = {
    "OpenAI": {
        "messages": _with_call(tool_calls=[{"id": "call_7", "function": ENCODED_CALL}]),
        "tools": [TOOL],
    },
    "OpenAI functions": {
        "messages": _with_call(function_call=ENCODED_CALL),
        "functions": [FUNCTION],
    },
    "OpenAI responses": {
        "instructions": SYSTEM,
        "input": [
            turn("user", [{"type": "input_text", "text": REQUEST}]),
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "id": "fc_1", "call_id": "c", **ENCODED_CALL},
            {"type": "function_call_output", "call_id": "c", "output": FOUND},
        ],
        "output": [turn("assistant", [{"type": "output_text", "text": ANSWER}], type="message")],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": SYSTEM}],
        "tools": [{"name": "find_book", "description": "Look a book up", "input_schema": SCHEMA}],
        "messages": [
            turn("user", REQUEST),
            turn(
                "assistant",
                [{"type": "tool_use", "id": "t", "name": "find_book", "input": ARGUMENTS}],
            ),
            turn(
                "user",
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "t",
                        "content": [{"type": "text", "text": FOUND}],
                    }
                ],
            ),
            turn("assistant", ANSWER),
        ],
    },
    "ShareGPT": {
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
        "conversations": shared_gpt(
            ("human", REQUEST),
            ("function_call", json.dumps(CALL)),
            ("observation", FOUND),
            ("gpt", ANSWER),
        ),
    },
    "Hermes": hermes(f"<tool_call>\n{CALL}\n</tool_call>\n"),
    "ToolACE": toolace(
        [_TOOLACE_TOOL],
        '[find_book(title="Émile", copies=1)]',
        json.dumps([{"name": "find_book", "results": RESULT}]),
    ),
    "Glaive": glaive(
        f"""<functioncall> {{"name": "find_book", "arguments": '{json.dumps(ARGUMENTS)}'}}"""
    ),
    "completion": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "tools": [TOOL]},
    "tau-bench": {"traj": MESSAGES, "tools": [TOOL], "reward": 1.0},
    "tau2": {
        "system": SYSTEM,
        "tools": [TOOL],
        "messages": [
            turn(
                "user", None, tool_calls=[{"name": "reboot", "arguments": {}, "requestor": "user"}]
            ),
            turn("tool", "done", requestor="user"),
            turn("user", REQUEST, tool_calls=None),
            turn("assistant", None, tool_calls=[CALL | {"id": "1", "requestor": "assistant"}]),
            turn("tool", RESULT, id="1"),
            turn("assistant", ANSWER),
        ],
    },
    "developer": {"messages": [turn("developer", SYSTEM), *MESSAGES[1:]], "tools": [TOOL]},
    "encoded": {
        "Messages": json.dumps(MESSAGES),
        "chat_template_kwargs": json.dumps({"tools": [TOOL]}),
    },
}
