"""OpenAI's HTTP API. `api` answers requests, which reach it through `listener` (aiohttp) or `replicas` (Ray Serve)."""
