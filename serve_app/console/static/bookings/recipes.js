// Writes the code with which each client uses a booking's model. docs/clients.md has the same recipes.

const quoted = JSON.stringify;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const TYPO = "Fix the typo in README.md";
const WEATHER = "What is the weather in Paris and in Rome?";
const RANKING = { query: "Which animals purr?", documents: ["Dogs bark.", "Cats purr."] };

const cohere = ({ model }, origin) => `import os
import cohere

client = cohere.ClientV2(os.environ["OPENAI_API_KEY"], base_url=${quoted(origin)})
answer = client.rerank(
    model=${quoted(model)},
    query=${quoted(RANKING.query)},
    documents=[${RANKING.documents.map((text) => quoted(text)).join(", ")}],
)
for result in answer.results:
    print(result.index, result.relevance_score)`;

function python({ model, task }, origin) {
  const call =
    task === "embed"
      ? `answer = client.embeddings.create(model=${quoted(model)}, input="Hello")
print(answer.data[0].embedding)`
      : `answer = client.chat.completions.create(
    model=${quoted(model)},
    messages=[{"role": "user", "content": "Hello"}],
    max_tokens=200,
)
print(answer.choices[0].message.content)`;
  return `from openai import OpenAI

client = OpenAI(base_url=${quoted(`${origin}/v1`)})
${call}`;
}

function curl({ model, task }, origin) {
  const chat = { model, messages: [{ role: "user", content: "Hello" }], max_tokens: 200 };
  const pooling = { embed: ["embeddings", { model, input: "Hello" }], rerank: ["rerank", { model, ...RANKING }] };
  const [route, body] = pooling[task] ?? ["chat/completions", chat];
  return `curl ${shellQuoted(`${origin}/v1/${route}`)} \\
  -H "Authorization: Bearer $OPENAI_API_KEY" \\
  -H "Content-Type: application/json" \\
  -d ${shellQuoted(quoted(body))}`;
}

const codex = ({ model, context }, origin) => `mkdir -p ~/.codex
cat > ~/.codex/slotbook.config.toml <<'END'
model = ${quoted(model)}
model_context_window = ${context}
features.view_image = false
model_provider = "slotbook"

[model_providers.slotbook]
name = "Slotbook"
base_url = ${quoted(`${origin}/v1`)}
env_key = "OPENAI_API_KEY"
END
codex exec --profile slotbook --sandbox workspace-write "${TYPO}"`;

const claudeCode = ({ model }, origin) => `export ANTHROPIC_BASE_URL=${shellQuoted(origin)}
export ANTHROPIC_AUTH_TOKEN=$OPENAI_API_KEY
export ANTHROPIC_MODEL=${shellQuoted(model)}
export ANTHROPIC_DEFAULT_{HAIKU,SONNET,OPUS}_MODEL=$ANTHROPIC_MODEL
claude --disallowed-tools WebSearch --print --permission-mode acceptEdits "${TYPO}"`;

const aiSdk = ({ model }, origin) => `import { createOpenAI } from "@ai-sdk/openai";
import { generateText, isStepCount, tool } from "ai";
import { z } from "zod";

const slotbook = createOpenAI({ baseURL: ${quoted(`${origin}/v1`)} });
const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => \`It is sunny in \${city}.\`,
});
const { text } = await generateText({
  model: slotbook(${quoted(model)}),
  tools: { weather },
  stopWhen: isStepCount(5),
  prompt: "${WEATHER}",
});
console.log(text);`;

const agentsSdk = ({ model }, origin) => `import agents
from openai import AsyncOpenAI

@agents.function_tool
def weather(city: str) -> str:
    return f"It is sunny in {city}."

agents.set_tracing_disabled(True)
client = AsyncOpenAI(base_url=${quoted(`${origin}/v1`)})
model = agents.OpenAIResponsesModel(${quoted(model)}, client)
agent = agents.Agent(name="Forecaster", model=model, tools=[weather])
result = agents.Runner.run_sync(agent, "${WEATHER}")
print(result.final_output)`;

/** Returns the code for each client that can use the booking's model, by the client's name. */
export function recipes(booking, origin) {
  const agents = { Codex: codex, "Claude Code": claudeCode, "Vercel AI SDK": aiSdk, "OpenAI Agents SDK": agentsSdk };
  const { task } = booking;
  const clients = { Python: task === "rerank" ? cohere : python, curl, ...(task === "generate" && agents) };
  return Object.fromEntries(Object.entries(clients).map(([name, write]) => [name, write(booking, origin)]));
}
