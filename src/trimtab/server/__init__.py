"""OpenAI's chat API as an ASGI app. The protocol knows a model only as a `ChatBackend`.

backend.py        `ChatBackend`, and `SamplerBackend`, which answers with one model.
app.py            The routes, with the checks of `Host`, `Origin` and the key, and the limits on size and queue.
chat_request.py   The body of a request: which parameters work, and which are refused.
chat_prompt.py    Turns a request's messages and tools into tokens.
chat_response.py  Writes the answer, whole or as server-sent events.
errors.py         OpenAI's error form.
http_server.py    Runs the app on a thread of its own.
"""
