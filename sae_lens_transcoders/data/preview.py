"""Render rows as the model will read them, for the `preview` command."""

import sys
from collections.abc import Iterator
from typing import Any

from sae_lens_transcoders.data.census import Census
from sae_lens_transcoders.data.contexts import Layout, counted_document
from sae_lens_transcoders.data.documents import unless_bad
from sae_lens_transcoders.data.pairs import pair_template, prompt_of, sides_in
from sae_lens_transcoders.data.rows import Source


def preview(
    source: Source, tokenizer: Any, date: str | None, census: Census
) -> Iterator[dict[str, Any]]:
    """Yield a record for each row, or two for a contrast pair. Text is shown before packing."""
    settings = {"context_size": sys.maxsize, "template_date": date}
    layout = Layout.from_settings(settings, tokenizer, sys.maxsize)
    for row in source:
        if sides := sides_in(row):
            template, documents = pair_template(tokenizer, date), {}
            with unless_bad(source, census.add_skipped):
                documents = {f"{row.place}, `{s}`": prompt_of(row, s, template) for s in sides}
            for document in documents.values():
                census.add(document)
        else:
            found = counted_document(row, layout.document, source, census)
            documents = {row.place: found} if found else {}
        for place, (content, tokens) in documents.items():
            text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            yield {"place": place, "shape": content.shape, "n_tokens": len(tokens), "text": text}
