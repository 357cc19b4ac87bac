"""Structured outputs: turns `StructuredOutputsParams` into a mask of the allowed tokens for each step.

llguidance does the work. A grammar can make it overflow its stack, take gigabytes or run for minutes, so it never runs
in the program's own process:

| Module | Runs in | Job |
|---|---|---|
| `lark` | any process | Pieces of Lark for grammars that a program writes |
| `pool`, `supervisor`, `processes` | the program | Start, keep and end the workers, on a thread of their own |
| `spawner` | one process for each model | Loads the vocabulary once, and forks the workers |
| `worker` | a process for each grammar | Compiles it and computes its masks, within the `limits` |
| `translation`, `schema`, `vocabulary` | the spawner and workers | Convert grammars and tokens for llguidance |
"""

from halfweight.grammar.lark import json_schema, literal, marker

__all__ = ["json_schema", "literal", "marker"]
