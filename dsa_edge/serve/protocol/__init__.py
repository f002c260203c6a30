"""OpenAI's API as data: the requests' bodies, their parsing, and its errors."""
