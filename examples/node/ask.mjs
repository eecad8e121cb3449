// This needs no changes. After `npm install`, run it with `tokenbook run -- node ask.mjs`.
import OpenAI from "openai";

const stream = await new OpenAI().chat.completions.create({
  model: "gpt-5.4",
  messages: [{ role: "user", content: "What is a trial balance?" }],
  stream: true,
});
for await (const chunk of stream) process.stdout.write(chunk.choices[0].delta.content ?? "");
