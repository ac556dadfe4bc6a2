"""An SSE-only server on the real Python SDK, 1.2.0 to 1.30: `python sse_server.py PORT`.

Its stream is at /sse and at /events. It prints a line when one opens, and when one closes.
"""

import asyncio
import itertools
import sys

import uvicorn
from mcp import McpError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.sse import SseServerTransport

NOTE = "note://today"
transport = SseServerTransport("/messages/")
# These outlive a connection, which a cancel ends on some versions.
waits, released, cancelled = itertools.count(1), asyncio.Event(), asyncio.Queue()


def text(value):
    return types.TextContent(type="text", text=str(value))


def make_server():
    """One server for each connection, so that its counter and subscriptions are that connection's."""
    server, tools = Server("old-server", "1.0"), {}
    counter, subscriptions = itertools.count(1), set()

    def tool(function):
        tools[function.__name__] = function

    async def progress(done, total):
        context = server.request_context
        if context.meta and context.meta.progressToken is not None:
            await context.session.send_progress_notification(context.meta.progressToken, done, total)

    @tool
    async def add(session, a, b):
        return a + b

    @tool
    async def count(session):
        return next(counter)

    @tool
    async def work(session):
        for step in (1, 2, 3):
            await progress(step, 3)
            await session.send_log_message("info", f"step {step}")
        return "done"

    @tool
    async def sample(session, prompt):
        message = types.SamplingMessage(role="user", content=text(prompt))
        return (await session.create_message([message], max_tokens=10)).content.text

    if hasattr(types, "ElicitRequest"):

        @tool
        async def elicit(session, message=None):
            if message:
                next(counter)
            schema = {"type": "object", "properties": {"name": {"type": "string"}}}
            answer = await session.elicit(message or "Who is there?", schema)
            return f"{answer.action} {answer.content['name']}"

    @tool
    async def roots(session):
        return " ".join(str(root.uri) for root in (await session.list_roots()).roots)

    @tool
    async def touch(session):
        for uri in subscriptions:
            await session.send_resource_updated(uri)
        return len(subscriptions)

    @tool
    async def fail(session):
        await progress(1, 2)
        error = McpError.__new__(McpError)  # The constructor differs between versions.
        error.error = types.ErrorData(code=4242, message="out of paper")
        raise error

    @tool
    async def wait(session):
        run = next(waits)
        try:
            await progress(1, 2)
            await released.wait()
        except asyncio.CancelledError:
            cancelled.put_nowait(run)
            raise
        await progress(2, 2)
        return f"run {run}"

    @tool
    async def release(session):
        released.set()
        return "released"

    @tool
    async def await_cancel(session):
        return f"run {await cancelled.get()} cancelled"

    async def call_tool(request):
        function = tools[request.params.name]
        value = await function(server.request_context.session, **request.params.arguments or {})
        return types.ServerResult(types.CallToolResult(content=[text(value)]))

    # The SDK's decorator would turn a JSON-RPC error into an `isError` result.
    server.request_handlers[types.CallToolRequest] = call_tool

    @server.list_tools()
    async def list_tools():
        return [types.Tool(name=name, inputSchema={"type": "object"}) for name in tools]

    @server.list_resources()
    async def list_resources():
        return [types.Resource(uri=NOTE, name="today")]

    @server.read_resource()
    async def read_resource(uri):
        return "Buy milk"

    @server.subscribe_resource()
    async def subscribe(uri):
        subscriptions.add(uri)

    @server.unsubscribe_resource()
    async def unsubscribe(uri):
        subscriptions.discard(uri)

    @server.list_prompts()
    async def list_prompts():
        return [types.Prompt(name="weather")]

    @server.get_prompt()
    async def get_prompt(name, arguments):
        message = types.PromptMessage(role="user", content=text(f"Weather in {arguments['city']}?"))
        return types.GetPromptResult(messages=[message])

    @server.set_logging_level()
    async def set_level(level):
        pass

    return server


async def app(scope, receive, send):
    if scope["method"] == "POST" and scope["path"] == "/messages/":
        await transport.handle_post_message(scope, receive, send)
    elif scope["method"] == "GET" and scope["path"] in ("/sse", "/events"):
        server = make_server()
        options = server.create_initialization_options(NotificationOptions(tools_changed=True), {})
        options.capabilities.resources.subscribe = True  # The SDK says false whatever the handlers.
        print("stream opened")
        async with transport.connect_sse(scope, receive, send) as streams:
            await server.run(*streams, options)
        print("stream closed")
    else:
        await send({"type": "http.response.start", "status": 404})
        await send({"type": "http.response.body"})


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), lifespan="off", log_level="warning")
