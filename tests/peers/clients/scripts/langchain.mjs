// LangChain's MCP adapter: `node langchain.mjs RUN`.
import { MCPAdapter } from "@langchain/mcp-adapters";
import { drive, headers, run, timeout } from "./driver.mjs";

await drive(async ({ url, answer }) => {
  // The adapter answers an old server's question only in this mode.
  const legacy = answer && { mode: "legacy", onElicitation: () => ({ action: "accept", content: answer }) };
  const adapter = new MCPAdapter({
    servers: { old: { transport: run.transport, url, headers, ...legacy } },
    prefixToolNameWithServerName: false,
    defaultToolTimeout: timeout,
  });
  const tools = Object.fromEntries((await adapter.listTools()).map((tool) => [tool.name, tool]));
  return { tools: Object.keys(tools), call: (name, input) => tools[name].invoke(input), close: () => adapter.close() };
});
