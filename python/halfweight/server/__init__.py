"""OpenAI's HTTP API. `api` answers requests, which `listener` brings it from aiohttp, and `replicas` from Ray Serve."""
