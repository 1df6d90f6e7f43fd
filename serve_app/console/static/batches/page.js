// The Batches page shows how far each batch has come. A tenant also sends batches here, and fetches and deletes files.

import { json, path } from "../lib/api.js";
import { formDialog, toast } from "../lib/dialog.js";
import { a, div, span } from "../lib/dom.js";
import { compact, money, number, plural } from "../lib/format.js";
import { choice, field } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { liveQuery } from "../lib/query.js";
import { actions, column, numeric, pager, table } from "../lib/table.js";
import { showTime } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, longList, meter, notice, page, stack, twoLines } from "../lib/widgets.js";

const ENDPOINTS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"];

const when = (unixSeconds) => showTime(1000 * unixSeconds);
const unbroken = (text) => span({ class: "unbroken" }, text);
const messagesOf = ({ errors }) => errors?.data.map(({ message }) => message) ?? [];
const download = (id, text) => a({ class: "button small", href: path`/v1/files/${id}/content`, download: "" }, text);

export function batchesPage(query) {
  const load = ({ after }) => json("GET", path`/v1/batches?after=${after}`);
  const list = liveQuery(query, { after: "" }, load, (found, { after }) => {
    const go = (after) => () => list.choose({ after });
    const paging = pager({ first: after && go(""), next: found.has_more && go(found.last_id) });
    return div({ class: "card" }, drawBatches(found.data), paging);
  });
  const about = "A batch is a file of requests that runs in idle time, within 24 hours.";
  const tools = !viewer.isStaff && viewer.mayChange && action("New batch", sendDialog, "primary");
  const files = !viewer.isStaff && live(() => json("GET", "/v1/files"), drawFiles);
  return page("Batches", { about, tools }, stack(list.element, files));
}

function drawBatches(batches) {
  const columns = [
    column("Batch", (one) => twoLines(when(one.created_at), unbroken(one.id))),
    viewer.isStaff && column("Tenant", (one) => one.tenant),
    column("Model", (one) => twoLines(one.model ?? "–", unbroken(one.endpoint))),
    column("Status", (one) => twoLines(badge(one.status.replace("_", " ")), noteOn(one))),
    column("Progress", progress),
    numeric("Charged", (one) => twoLines(money(one.charged_nanos), `${compact(one.usage.total_tokens)} tokens`)),
    actions((one) => [
      !viewer.isStaff && one.output_file_id && download(one.output_file_id, "Results"),
      !viewer.isStaff && one.error_file_id && download(one.error_file_id, "Errors"),
      viewer.mayChange && one.status === "in_progress" && action("Cancel", () => cancelDialog(one), "small"),
    ]),
  ];
  return table(batches, columns, { none: "There are no batches." });
}

function noteOn(batch) {
  if (batch.status === "in_progress") return `Due by ${when(batch.expires_at)}`;
  return batch.errors?.data[0].code !== "batch_cancelled" && messagesOf(batch)[0];
}

function progress({ request_counts: { total, completed, failed } }) {
  const text = `${number(completed)} of ${number(total)}${failed ? `, ${number(failed)} failed` : ""}`;
  return total ? meter(completed / total, text) : "–";
}

function drawFiles({ data }) {
  const columns = [
    column("File", (one) => twoLines(one.filename, one.id)),
    numeric("Bytes", (one) => number(one.bytes)),
    column("Expires", (one) => when(one.expires_at)),
    actions((one) => [
      download(one.id, "Download"),
      viewer.mayChange && action("Delete", () => deleteDialog(one), "small"),
    ]),
  ];
  const about = "Requests and results count toward your tenant's quota until they expire.";
  return card("Files", { about }, table(data, columns, { none: "There are no files." }));
}

function sendDialog() {
  async function submit({ endpoint }, form) {
    const body = new FormData();
    body.set("purpose", "batch");
    body.set("file", form.elements.file.files[0]);
    const file = await json("POST", "/v1/files", { body, signal: null }); // A large file may take minutes.
    const batch = await json("POST", "/v1/batches", {
      body: { input_file_id: file.id, endpoint, completion_window: "24h" },
    });
    if (batch.status !== "failed") return batch;
    await json("DELETE", path`/v1/files/${file.id}`);
    throw Object.assign(new Error("The file was not run, and nothing was charged."), { lines: messagesOf(batch) });
  }
  formDialog("New batch", {
    fields: [
      field("Requests", { name: "file", type: "file", required: true }, "One on each line, in OpenAI's batch format."),
      choice("Endpoint", { name: "endpoint" }, ENDPOINTS),
    ],
    action: "Send",
    submit,
    explain: ({ message, lines }) => notice("bad", message, lines && longList(lines)),
    done: (batch) => toast(`Sent ${plural(batch.request_counts.total, "request")}.`),
  });
}

function cancelDialog({ id }) {
  formDialog("Cancel this batch?", {
    about: "The requests that it has answered are kept, and are charged for.",
    action: "Cancel the batch",
    tone: "danger",
    submit: () => json("POST", path`/v1/batches/${id}/cancel`),
  });
}

function deleteDialog({ id, filename }) {
  formDialog("Delete this file?", {
    about: `${filename} cannot be fetched afterwards.`,
    action: "Delete the file",
    tone: "danger",
    submit: () => json("DELETE", path`/v1/files/${id}`),
  });
}
