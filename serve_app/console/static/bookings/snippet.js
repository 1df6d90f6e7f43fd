// Shows code that uses a booking's model, ready to paste.

import { div } from "../lib/dom.js";
import { card, copyable, switcher } from "../lib/widgets.js";

const quoted = JSON.stringify;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function python({ model, task }, base) {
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

client = OpenAI(base_url=${quoted(base)})
${call}`;
}

function curl({ model, task }, base) {
  const chat = { model, messages: [{ role: "user", content: "Hello" }], max_tokens: 200 };
  const [route, body] = task === "embed" ? ["embeddings", { model, input: "Hello" }] : ["chat/completions", chat];
  return `curl ${shellQuoted(`${base}/${route}`)} \\
  -H "Authorization: Bearer $OPENAI_API_KEY" \\
  -H "Content-Type: application/json" \\
  -d ${shellQuoted(quoted(body))}`;
}

export function snippet(booking) {
  const shown = div();
  const show = (language) =>
    shown.replaceChildren(copyable({ python, curl }[language](booking, `${location.origin}/v1`)));
  show("python");
  const about = "Set OPENAI_API_KEY to a key of yours.";
  return card(
    "Use it",
    { about, tools: switcher("Language", { python: "Python", curl: "curl" }, "python", show) },
    shown,
  );
}
