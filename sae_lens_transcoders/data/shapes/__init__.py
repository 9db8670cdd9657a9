"""Parsers for the conversation formats ("shapes") of data sets and agent logs."""
