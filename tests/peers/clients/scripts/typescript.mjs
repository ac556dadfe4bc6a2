// The TypeScript SDK's client: `node typescript.mjs RUN NAME auto|REVISION [--only-connect]`.
import { Client, SSEClientTransport, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { drive, headers, run, text, timeout } from "./driver.mjs";

const [name, revision, onlyConnect] = process.argv.slice(3);
const sse = run.transport === "sse";
const mode = sse ? "legacy" : revision === "auto" ? "auto" : { pin: revision };
const Transport = sse ? SSEClientTransport : StreamableHTTPClientTransport;

async function connect({ url, answer }) {
  const capabilities = answer ? { elicitation: {} } : {};
  const client = new Client({ name, version: "1.0" }, { capabilities, versionNegotiation: { mode } });
  if (answer) client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: answer }));
  client.onerror = (error) => console.error("Uncaught error:", String(error));
  await client.connect(new Transport(new URL(url), { requestInit: { headers } }));
  return {
    tools: onlyConnect ? [] : (await client.listTools()).tools.map((tool) => tool.name),
    call: async (name, input) => text(await client.callTool({ name, arguments: input }, { timeout })),
    close: () => client.close(),
  };
}

for (let opened = 0; opened < run.times; opened++) await drive(connect);
