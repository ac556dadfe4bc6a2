// What the JavaScript clients' scripts share. Each takes the run as its argument, in JSON.
export const run = JSON.parse(process.argv[2]);
export const timeout = run.timeout ? run.timeout * 1000 : undefined;
export const headers = run.token ? { Authorization: `Bearer ${run.token}` } : {};
export const text = (result) => result.content.map((block) => block.text).join("\n");

// Opens the run's clients, and makes the calls that `models.Plain` orders, until it orders none.
// `connect({ url, answer })` resolves to `{ tools, call, close }`, and `call(name, input)` to a text.
export async function drive(connect) {
  const clients = [];
  for (const each of run.clients) clients.push(await connect(each));
  const settle = async ([id, name, input], index) => [
    id,
    await clients[index % clients.length].call(name, input).catch(String),
  ];
  for (let results = {}; ; ) {
    const body = JSON.stringify({ tools: clients.at(-1).tools, results });
    const calls = await (await fetch(`${run.model}/turn`, { method: "POST", body })).json();
    if (!calls.length) break;
    results = Object.fromEntries(await Promise.all(calls.map(settle)));
  }
  await Promise.all(clients.map((client) => client.close()));
}
