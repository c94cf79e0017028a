// Asks the server through each client, with its default retries, and prints the error that each ends with.
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { ChatOpenAI } from "@langchain/openai";
import { generateText, streamText } from "ai";

const baseURL = process.argv[2];
const openai = createOpenAI({ baseURL, apiKey: "unused" }).chat("assistant");
const compatible = createOpenAICompatible({ baseURL, name: "local" })("assistant");
const langchain = new ChatOpenAI({ model: "assistant", apiKey: "unused", configuration: { baseURL } });

async function streamed(model, prompt) {
  for await (const part of streamText({ model, prompt, onError() {} }).fullStream) {
    if (part.type === "error") throw part.error;
  }
}

const clients = {
  control: (prompt) => generateText({ model: openai, prompt }),
  ai: (prompt) => generateText({ model: openai, prompt }),
  aiStreamed: (prompt) => streamed(openai, prompt),
  compatible: (prompt) => generateText({ model: compatible, prompt }),
  compatibleStreamed: (prompt) => streamed(compatible, prompt),
  langchain: (prompt) => langchain.invoke(prompt),
  langchainStreamed: async (prompt) => Array.fromAsync(await langchain.stream(prompt)),
};
const outcomes = Object.entries(clients).map(async ([name, ask]) => [
  name,
  await ask(name).then(() => "no error", (error) => error.message ?? String(error)),
]);
console.log(JSON.stringify(Object.fromEntries(await Promise.all(outcomes))));
