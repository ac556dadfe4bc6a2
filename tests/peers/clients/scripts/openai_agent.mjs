// Agents on `@openai/agents`, each with one MCP client: `node openai_agent.mjs RUN`.
// All clients are open from the start, and their agents run one after the other.
import { Agent, MCPServerSSE, MCPServerStreamableHttp, Runner } from "@openai/agents";
import { headers, run, timeout } from "./driver.mjs";

const Server = run.transport === "sse" ? MCPServerSSE : MCPServerStreamableHttp;
const servers = run.clients.map(({ url }) => new Server({ name: "old", url, timeout, requestInit: { headers } }));
for (const server of servers) await server.connect();
for (const server of servers) {
  await new Runner().run(new Agent({ name: "agent", mcpServers: [server] }), "go", { maxTurns: 100 });
}
for (const server of servers) await server.close();
