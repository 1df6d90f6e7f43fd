// This card manages the address from which a calendar app follows a tenant's bookings.

import { api, path } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { p } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { viewer } from "../lib/viewer.js";
import { action, card } from "../lib/widgets.js";
import { showOnce } from "./secret.js";

const ABOUT = "Subscribe to it in a calendar app. Whoever has the address can read your bookings, and do nothing else.";

export function feed() {
  const address = path`/tenants/${viewer.tenant}/feed`;

  const make = (isReplacing) =>
    formDialog("New feed address", {
      about: isReplacing ? "The present address will stop working." : ABOUT,
      action: "Make the address",
      submit: () => api.post(address),
      done: ({ url }) => showOnce("Your feed address", url && new URL(url, location).href),
    });

  const revoke = () =>
    formDialog("Revoke the feed address?", {
      about: "Calendar apps that use it will get no more changes.",
      action: "Revoke",
      tone: "destroy",
      submit: () => api.delete(address),
    });

  function draw({ has_feed, feed_owner_keys }) {
    const mayChange = has_feed ? viewer.mayActOn(feed_owner_keys) : viewer.mayChange;
    const tools = mayChange && [
      action(has_feed ? "Replace the address" : "Make an address", () => make(has_feed), "small"),
      has_feed && action("Revoke the address", revoke, "small danger"),
    ];
    return card(
      "Calendar feed",
      { about: ABOUT, tools },
      p(has_feed ? "An address is in use." : "There is no address yet."),
    );
  }

  return live(() => api.get(path`/tenants/${viewer.tenant}`), draw, 30_000);
}
