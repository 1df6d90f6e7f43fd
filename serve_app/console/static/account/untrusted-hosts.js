// This card shows whether a tenant lets untrusted hosts serve it, and lets its admin change that.

import { api, path } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { p } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { viewer } from "../lib/viewer.js";
import { action, card } from "../lib/widgets.js";

const ABOUT = "They add capacity, but whoever owns such a machine can read the prompts and answers that it serves.";

export function untrustedHosts() {
  const address = path`/tenants/${viewer.tenant}`;

  const change = (optsIn) =>
    formDialog(optsIn ? "Opt in to untrusted hosts?" : "Opt out of untrusted hosts?", {
      about: optsIn ? ABOUT : "Your bookings on them move, or end if no equal device is free.",
      action: optsIn ? "Opt in" : "Opt out",
      submit: () => api.patch(address, { untrusted_hosts: optsIn }),
    });

  function draw({ untrusted_hosts: hasOptedIn, keep_in_cluster }) {
    const mayChange = viewer.mayChange && !viewer.isRestricted && !keep_in_cluster;
    const tools = mayChange && action(hasOptedIn ? "Opt out" : "Opt in", () => change(!hasOptedIn), "small");
    const state = hasOptedIn ? "They may serve your requests and bookings." : "They get none of your prompts.";
    return card("Untrusted hosts", { about: ABOUT, tools }, p(state));
  }

  return live(() => api.get(address), draw, 30_000);
}
