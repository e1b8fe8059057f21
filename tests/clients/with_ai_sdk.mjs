// Does what the Python programs here do. task.py describes the arguments.
import { execSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import * as settings from "./settings.mjs";

const [provider, mode, ...questions] = process.argv.slice(2);
const tools = {
  read: tool({
    description: "Reads a file.",
    inputSchema: z.object({ path: z.string() }),
    execute: ({ path }) => readFileSync(path, "utf8"),
  }),
  edit: tool({
    description: "Replaces text in a file.",
    inputSchema: z.object({ path: z.string(), old: z.string(), new: z.string() }),
    execute: ({ path, old, new: text }) => {
      writeFileSync(path, readFileSync(path, "utf8").replace(old, () => text));
      return "Edited.";
    },
  }),
  run: tool({
    description: "Runs a shell command, for at most so many seconds.",
    inputSchema: z.object({ command: z.string(), seconds: z.number() }),
    execute: ({ command, seconds }) => execSync(command, { encoding: "utf8", timeout: seconds * 1000 }),
  }),
};
const schema = z.object({ total: z.number().int(), fixed: z.boolean() });
const messages = [];
for (const content of questions) {
  messages.push({ role: "user", content });
  const result = await (mode === "stream" ? streamText : generateText)({
    ...settings[provider],
    instructions: "You mend programs.",
    messages,
    tools,
    stopWhen: stepCountIs(10),
    output: mode === "schema" ? Output.object({ schema }) : undefined,
  });
  messages.push(...(await result.responseMessages));
  console.log(
    mode === "schema" ? `total=${result.output.total} fixed=${result.output.fixed}` : await result.text,
  );
}
