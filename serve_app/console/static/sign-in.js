// The sign-in page sends the key once, and exchanges it for a cookie that no script can read.

import { api, url } from "./lib/api.js";
import { a, div, h1, img, main, p } from "./lib/dom.js";
import { actionForm, field } from "./lib/forms.js";
import { notice as box } from "./lib/widgets.js";

export const EXPIRED = "Your access has expired. Ask the operator to extend it.";

// Anyone can write an address, so the error code in it is only looked up here and is never shown.
const FAILURES = new Map([
  ["oidc_not_configured", "Single sign-on is not set up here. Sign in with a key."],
  ["oidc_unavailable", "The sign-on provider does not answer. Try again, or sign in with a key."],
  ["oidc_refused", "The sign-on provider did not let you in."],
  ["oidc_expired", "That took too long. Start again."],
  ["no_role", "You are known to the provider, but have no role here. Ask the operator for one."],
  [
    "groups_withheld",
    "The sign-on provider withheld your groups, since you are in too many. Ask the operator to name you directly.",
  ],
  ["member_taken", "Somebody else has signed in as this member. Ask an admin to revoke that key."],
  ["expired_api_key", EXPIRED],
  ["tenant_not_found", "Your tenant does not exist yet. Ask the operator to add it."],
]);
const FAILED = "Single sign-on did not work. Try again, or sign in with a key.";

export function signInPage({ oidc, notice, done }) {
  const code = new URLSearchParams(location.search).get("error");
  history.replaceState(null, "", location.pathname + location.hash);
  return main(
    { class: "sign-in" },
    div(
      { class: "card" },
      img({ src: "/console/icon.svg", alt: "" }),
      h1("Sign in to Slotbook"),
      p({ class: "quiet" }, "Book GPUs, and see what they delivered."),
      notice && box("warn", notice),
      code && box("bad", FAILURES.get(code) ?? FAILED),
      actionForm({
        fields: field("Key", { name: "key", type: "password", required: true, autocomplete: "current-password" }),
        action: "Sign in",
        async submit({ key }) {
          await api.post("/sign-in", { key });
          await done();
        },
      }),
      oidc && singleSignOn(),
      p({ class: "quiet small" }, "Your operator gives you a key. It is the same one that your OpenAI client uses."),
    ),
  );
}

/** The link names the page to come back to, which may change while the sign-in page is shown. */
function singleSignOn() {
  const address = () => url("/sign-in/oidc", { page: location.hash.slice(1) });
  const onclick = ({ currentTarget: link }) => (link.href = address());
  return a({ class: "button", href: address(), onclick }, "Use single sign-on");
}
