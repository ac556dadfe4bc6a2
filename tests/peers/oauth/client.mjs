// A TypeScript client that knows only a URL: `node client.mjs MAJOR_VERSION URL MODE SECONDS BROWSER...`.
// It logs in, and calls a tool five times a second for SECONDS. MODE is "legacy", "auto" or a revision to pin.
import { execFile } from "node:child_process";
import { createServer } from "node:http";
import { setTimeout } from "node:timers/promises";
import { emit, sdk, v2 } from "../interop/sdk.mjs";

const [url, mode, seconds, program, ...words] = process.argv.slice(3);
const { promise: cameBack, resolve } = Promise.withResolvers();
const callback = createServer((request, response) => {
  resolve(new URL(request.url, "http://127.0.0.1").searchParams);
  response.end();
});
await new Promise((listening) => callback.listen(0, "127.0.0.1", listening));

const kept = {};
const redirectUrl = `http://127.0.0.1:${callback.address().port}/callback`;
const authProvider = {
  redirectUrl,
  clientMetadata: {
    client_name: "typescript",
    application_type: "native",
    redirect_uris: [redirectUrl],
    grant_types: ["authorization_code", "refresh_token"],
    token_endpoint_auth_method: "none",
  },
  redirectToAuthorization: (link) => void execFile(program, [...words, link.href]),
};
for (const name of ["ClientInformation", "Tokens", "CodeVerifier", "DiscoveryState"]) {
  authProvider[`save${name}`] = (value) => void (kept[name] = value);
  authProvider[name[0].toLowerCase() + name.slice(1)] = () => kept[name];
}

const options = v2 ? { versionNegotiation: { mode: { legacy: "legacy", auto: "auto" }[mode] ?? { pin: mode } } } : {};
const newClient = () => new sdk.Client({ name: "typescript", version: "1" }, options);
const newTransport = () => new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider });
const stranger = newTransport();
await newClient().connect(stranger).catch(() => {});
const answer = await cameBack;
await stranger.finishAuth(v2 ? answer : answer.get("code"));

const client = newClient();
const transport = newTransport();
await client.connect(transport);
for (const end = Date.now() + seconds * 1000; Date.now() < end; await setTimeout(200)) {
  emit("said", (await client.callTool({ name: "visit", arguments: {} })).content[0].text);
}
emit("done", v2 ? client.getNegotiatedProtocolVersion() : transport.protocolVersion);
process.exit(0);
