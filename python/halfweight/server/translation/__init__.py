"""OpenAI's Responses API and Anthropic's Messages API, as translations of chat completions.

A request is rewritten as the body of a chat completion, which `read_chat` then reads like any other. So a conversation
has the same prompt in all three APIs. The reply goes through the chat's own parser, and is only written differently.
"""
