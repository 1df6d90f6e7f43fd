// tests/system/shared_cluster/test_third_party_clients.py runs this, and gives it the address and keys in the environment.
import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI from "openai";

const client = new OpenAI();
const question = "What is the capital of France?"; // see tests/support/smol.py
const chat = { model: "llamacpp", messages: [{ role: "user", content: question }], temperature: 0, max_tokens: 6 };
const asked = { model: "llamacpp", input: question, temperature: 0, max_output_tokens: 6 };
const city = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"], additionalProperties: false };

function watched(apiKey, afterAnswer = () => {}) {
  const statuses = [];
  const watch = async (...request) => {
    const answer = await fetch(...request);
    statuses.push(answer.status);
    afterAnswer();
    return answer;
  };
  return [new OpenAI({ apiKey, fetch: watch, maxRetries: 20 }), statuses];
}

test("models", async () => {
  const names = [];
  for await (const model of client.models.list()) names.push(model.id);
  assert.ok(names.includes((await client.models.retrieve("llamacpp")).id));
});

test("chat, whole and streamed", async () => {
  const whole = await client.chat.completions.create(chat);
  const streamed = await client.chat.completions.stream({ ...chat, stream_options: { include_usage: true } }).finalChatCompletion();
  assert.match(whole.choices[0].message.content, /Paris/);
  assert.match(streamed.choices[0].message.content, /Paris/);
  assert.equal(streamed.usage.prompt_tokens, whole.usage.prompt_tokens);
  assert.equal(typeof whole._request_id, "string");
});

test("structured output", async () => {
  const response_format = { type: "json_schema", json_schema: { name: "city", schema: city, strict: true } };
  const answer = await client.chat.completions.parse({ ...chat, max_tokens: 60, response_format });
  assert.deepEqual(answer.choices[0].message.parsed, { city: "Paris" });
});

test("completions, whole and streamed", async () => {
  const counting = { model: "llamacpp", prompt: "1, 2, 3, 4, 5,", temperature: 0, max_tokens: 3 };
  let text = "";
  for await (const chunk of await client.completions.create({ ...counting, stream: true })) text += chunk.choices[0].text;
  assert.deepEqual([text, (await client.completions.create(counting)).choices[0].text], [" 6,", " 6,"]);
});

test("embeddings, in base64 by default and as floats", async () => {
  const texts = { model: "embed-onnx", input: ["a cat", "a tax form"] };
  const decoded = (await client.embeddings.create(texts)).data[1].embedding;
  const floats = (await client.embeddings.create({ ...texts, encoding_format: "float" })).data[1].embedding;
  assert.equal(decoded.length, 384);
  assert.ok(floats.every((value, index) => Math.abs(value - decoded[index]) < 1e-5));
});

test("responses, whole, streamed and in the background", async () => {
  assert.match((await client.responses.create(asked)).output_text, /Paris/);
  let text = "";
  const stream = client.responses.stream(asked).on("response.output_text.delta", (event) => (text += event.delta));
  assert.equal((await stream.finalResponse()).output[0].content[0].text, text);
  assert.match(text, /Paris/);

  let run = await client.responses.create({ ...asked, background: true });
  while (["queued", "in_progress"].includes(run.status)) {
    await new Promise((resolve) => setTimeout(resolve, 100));
    run = await client.responses.retrieve(run.id);
  }
  assert.match(run.output_text, /Paris/);
  await client.responses.delete(run.id);
  await assert.rejects(client.responses.retrieve(run.id), OpenAI.NotFoundError);
});

test("errors that a retry cannot cure", async () => {
  for (const [key, change, kind, code] of [
    ["wrong", {}, OpenAI.AuthenticationError, "invalid_api_key"],
    [client.apiKey, { model: "other" }, OpenAI.NotFoundError, "model_not_found"],
    [client.apiKey, { messages: [{ role: "user", content: "a ".repeat(6000) }] }, OpenAI.BadRequestError, "context_length_exceeded"],
    [process.env.KEY_WITHOUT_CREDIT, {}, OpenAI.RateLimitError, "insufficient_quota"],
  ]) {
    const [refused, statuses] = watched(key);
    const error = await refused.chat.completions.create({ ...chat, ...change }).catch((error) => error);
    assert.deepEqual([error.constructor, error.code, statuses.length], [kind, code, 1]);
  }
});

test("a rate limit is retried", async () => {
  const apiKey = process.env.KEY_FOR_ONE_AT_ONCE;
  const first = await new OpenAI({ apiKey }).chat.completions.create({ ...chat, max_tokens: 900, ignore_eos: true, stream: true });
  const [second, statuses] = watched(apiKey, () => first.controller.abort());
  assert.match((await second.chat.completions.create(chat)).choices[0].message.content, /Paris/);
  assert.deepEqual([...new Set(statuses)], [429, 200]);
});
