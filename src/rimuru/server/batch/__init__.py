"""Answers a file of requests, in OpenAI's batch format, with the server's routes and no port."""
