// The real TypeScript SDK client, 1.x or 2.x: `node client.mjs MAJOR MODE URL [roots]`.
// It reads and writes the same lines as client.py.
import { createInterface } from "node:readline";
import { emit, sdk, v2 } from "./sdk.mjs";

const [mode, url, ...flags] = process.argv.slice(3);

const roots = flags.includes("roots");
const capabilities = { sampling: {}, elicitation: {}, ...(roots && { roots: {} }) };
const negotiation = { session: "legacy", sse: "legacy", auto: "auto" }[mode] ?? { pin: mode };
const client = new sdk.Client(
  { name: "interop", version: "1.0" },
  { capabilities, ...(v2 && { versionNegotiation: { mode: negotiation } }) },
);

client.setRequestHandler(v2 ? "sampling/createMessage" : sdk.CreateMessageRequestSchema, ({ params }) => {
  emit("sampling", params.messages[0].content.text);
  return { role: "assistant", model: "m", content: { type: "text", text: "Paris" } };
});
client.setRequestHandler(v2 ? "elicitation/create" : sdk.ElicitRequestSchema, ({ params }) => {
  emit("elicitation", params.message);
  return { action: "accept", content: { name: "Ada" } };
});
if (roots) {
  client.setRequestHandler(v2 ? "roots/list" : sdk.ListRootsRequestSchema, () => {
    emit("roots");
    return { roots: [{ uri: "file:///project" }] };
  });
}
client.fallbackNotificationHandler = async ({ method, params }) => emit(method, params);
client.onerror = (error) => emit("error", String(error));

const calls = new Map();
const operations = {
  tools: async () => (await client.listTools()).tools.map((tool) => tool.name),
  async call(id, name, args) {
    calls.set(id, new AbortController());
    const onprogress = ({ progress, total }) => emit("progress", [progress, total]);
    const options = { signal: calls.get(id).signal, onprogress, timeout: 120_000 };
    const result = await client.callTool({ name, arguments: args }, ...(v2 ? [] : [undefined]), options);
    return (result.isError ? "failed: " : "") + result.content.map((block) => block.text).join("\n");
  },
  cancel: (id, call) => calls.get(call).abort("cancelled"),
  prompt: async (id, name, args) => (await client.getPrompt({ name, arguments: args })).messages[0].content.text,
  read: async (id, uri) => (await client.readResource({ uri })).contents[0].text,
  level: async (id, level) => void (await client.setLoggingLevel(level)),
  subscribe: async (id, uri) => void (await client.subscribeResource({ uri })),
};

async function run(id, operation, ...args) {
  try {
    emit(id, { result: (await operations[operation](id, ...args)) ?? null });
  } catch ({ code, message, data }) {
    emit(id, { error: { code, message: message.replace(/^MCP error -?\d+: /, ""), data } });
  }
}

const transport = new (mode === "sse" ? sdk.SSEClientTransport : sdk.StreamableHTTPClientTransport)(new URL(url));
await client.connect(transport).catch(({ code, message }) => {
  emit("connected", { error: { code, message } });
  process.exit(1);
});
emit("connected", { result: (v2 ? client.getNegotiatedProtocolVersion() : transport._protocolVersion) ?? null });
for await (const line of createInterface({ input: process.stdin })) run(...JSON.parse(line));
await transport.terminateSession?.();
await client.close();
