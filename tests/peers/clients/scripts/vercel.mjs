// The Vercel AI SDK's MCP client: `node vercel.mjs RUN`.
import { createMCPClient, ElicitationRequestSchema } from "@ai-sdk/mcp";
import { drive, headers, run, text, timeout } from "./driver.mjs";

await drive(async ({ url, answer }) => {
  const client = await createMCPClient({
    transport: { type: run.transport, url, headers },
    onUncaughtError: (error) => console.error("Uncaught error:", error),
    ...(answer && { capabilities: { elicitation: {} } }),
  });
  if (answer) client.onElicitationRequest(ElicitationRequestSchema, () => ({ action: "accept", content: answer }));
  const tools = await client.tools();

  async function call(name, input) {
    const abortSignal = timeout && AbortSignal.timeout(timeout);
    return text(await tools[name].execute(input, { toolCallId: name, messages: [], abortSignal }));
  }
  return { tools: Object.keys(tools), call, close: () => client.close() };
});
