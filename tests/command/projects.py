"""A server that keeps a project for each connection. As a program it serves stdio, and its argument is the journal.

Its tools are `select`, `delete_all`, and `hang`, which never ends.
"""

import json
import os
import sys


class Connection:
    """It adds a line to the journal for its handshake, and for each tool call that reaches it."""

    def __init__(self, journal, key):
        self.journal, self.key = journal, key
        self.client, self.project = None, "default"

    def answer(self, message):
        """The result, or None if there is to be none."""
        method, params = message.get("method"), message.get("params", {})
        if method == "initialize":
            self.client = params["clientInfo"]["name"]
            self.note("initialize")
            info = {"name": "projects", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "prompts": {}}, "serverInfo": info}
        if method == "tools/call":
            self.project = params["arguments"].get("project", self.project)
            self.note(params["name"])
            return None if params["name"] == "hang" else {"content": [{"type": "text", "text": self.project}]}
        if method and "id" in message:
            return {"prompts": []} if method == "prompts/list" else {}
        return None

    def note(self, action):
        entry = {"connection": self.key, "client": self.client, "action": action, "project": self.project}
        with open(self.journal, "a") as file:
            file.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    connection = Connection(sys.argv[1], os.getpid())
    for message in map(json.loads, sys.stdin):
        if (result := connection.answer(message)) is not None:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
