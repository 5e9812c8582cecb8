// A tool loop of the Vercel AI SDK with its default OpenAI provider. Prints each step's text and calls as JSON.
const { readFileSync } = require("node:fs");
const { openai } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const [mode, prompt] = process.argv.slice(2);
const read = (path) => readFileSync(path, "utf8");
const tools = {
  read: tool({ inputSchema: z.object({ path: z.string() }), execute: async ({ path }) => read(path) }),
  shell: openai.tools.shell({
    execute: async ({ action }) => ({
      output: [{ stdout: read(action.commands[0].split(" ")[1]), stderr: "", outcome: { type: "exit", exitCode: 0 } }],
    }),
  }),
  apply_patch: openai.tools.applyPatch({
    execute: async ({ operation }) => ({ status: "completed", output: read(operation.path) }),
  }),
};

async function main() {
  const loop = mode === "stream" ? streamText : generateText;
  const result = await loop({ model: openai("scripted"), prompt, tools, stopWhen: stepCountIs(2), maxRetries: 0 });
  const steps = await result.steps;
  console.log(JSON.stringify(steps.map((step) => [step.text, step.toolCalls.map((call) => call.toolName)])));
}

main();
