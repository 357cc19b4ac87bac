"""`LLM` and `AsyncLLM`: they turn prompts into requests for the C++ engine, and its tokens into text and results."""
