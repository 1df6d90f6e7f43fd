// This is the console's entry point. It finds out who is signed in, and shows the page that the address names. Each
// page is a function that returns elements. lib/ has what the pages share.

import { keysPage } from "./account/keys.js";
import { offeredModelsPage } from "./account/models.js";
import { requestPage, requestsPage } from "./account/requests.js";
import { usagePage } from "./account/usage.js";
import { batchesPage } from "./batches/page.js";
import { bookingsPage } from "./bookings/list.js";
import { bookingPage } from "./bookings/page.js";
import { calendarPage } from "./calendar/page.js";
import { invoicesPage } from "./invoices/list.js";
import { invoicePage } from "./invoices/page.js";
import { api, onSignedOut } from "./lib/api.js";
import { a, button, div, header, img, main, nav, span, strong } from "./lib/dom.js";
import { toast } from "./lib/dialog.js";
import { viewer } from "./lib/viewer.js";
import { empty, failure, page } from "./lib/widgets.js";
import { membersPage } from "./members/page.js";
import { auditPage } from "./operator/audit.js";
import { configurationPage } from "./operator/configuration.js";
import { devicesPage } from "./operator/devices.js";
import { earningsPage } from "./operator/earnings.js";
import { hostsPage } from "./operator/hosts.js";
import { hostStatementPage } from "./operator/host-earnings.js";
import { limitsPage } from "./operator/limits.js";
import { importPage } from "./operator/litellm.js";
import { modelsPage } from "./operator/models.js";
import { tenantsPage } from "./operator/tenants.js";
import { EXPIRED, signInPage } from "./sign-in.js";
import { waitlistPage } from "./waitlist/page.js";

const COMMON_PAGES = {
  calendar: ["Calendar", calendarPage],
  bookings: ["Bookings", (query, id) => (id ? bookingPage(id) : bookingsPage(query))],
  waitlist: ["Waitlist", waitlistPage],
  batches: ["Batches", batchesPage],
  usage: ["Usage", usagePage],
  requests: ["Requests", (query, id) => (id ? requestPage(decodeURIComponent(id)) : requestsPage(query))],
  invoices: ["Invoices", (query, tenant) => (tenant ? invoicePage(query, tenant) : invoicesPage(query))],
  keys: ["Keys", keysPage],
  members: ["Members", membersPage],
};
const TENANT_PAGES = { models: ["Models", offeredModelsPage] };
const STAFF_PAGES = {
  devices: ["Devices", devicesPage],
  hosts: ["Hosts", hostsPage],
  models: ["Models", modelsPage],
  tenants: ["Tenants", tenantsPage],
  limits: ["Limits", limitsPage],
  configuration: ["Configuration", configurationPage],
  import: ["Import", importPage],
  earnings: ["Earnings", (query, host) => (host ? hostStatementPage(query, host) : earningsPage(query))],
  audit: ["Audit trail", auditPage],
};

const ENDED = "Your sign-in has ended. Sign in again.";

const app = document.getElementById("app");
// Tabs share the cookie, so each tells the others who is signed in, and none goes on showing an earlier viewer.
const tabs = new BroadcastChannel("viewer");

async function start(notice) {
  viewer.set(null);
  closeDialogs();
  try {
    const { caller, oidc } = await api.get("/sign-in");
    viewer.set(caller);
    tabs.postMessage(viewer.key);
    if (caller) return route();
    document.title = "Sign in · Slotbook";
    app.replaceChildren(signInPage({ oidc, notice, done: () => start() }));
    app.querySelector("input").focus();
  } catch (error) {
    app.replaceChildren(
      main(
        { class: "sign-in" },
        failure(error, () => start(notice)),
      ),
    );
  }
}

function route() {
  if (!viewer.role) return;
  closeDialogs();
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id] = (path || "calendar").split("/");
  const pages = new Map(Object.entries({ ...COMMON_PAGES, ...(viewer.isStaff ? STAFF_PAGES : TENANT_PAGES) }));
  const [title, draw] = pages.get(name) ?? ["Not found", notFound];
  const content = main({ tabindex: -1 }, draw(new URLSearchParams(query), id));
  document.title = `${title} · Slotbook`;
  app.replaceChildren(sidebar(name), content);
  app.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  content.focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** The operator reaches a tenant's members from the Tenants page, and a member who is no admin gets no invoice. */
const isOffered = (name) => ({ members: !viewer.isStaff && viewer.seesAll, invoices: viewer.seesAll })[name] ?? true;

function sidebar(current) {
  const links = (pages) =>
    Object.entries(pages).map(
      ([name, [title]]) => isOffered(name) && a({ href: `#/${name}`, "aria-current": name === current && "page" }, title),
    );
  return header(
    { class: "sidebar" },
    a({ class: "brand", href: "#/calendar" }, img({ src: "/console/icon.svg", alt: "" }), "Slotbook"),
    nav(links(COMMON_PAGES), viewer.isStaff ? [span("Operator"), links(STAFF_PAGES)] : links(TENANT_PAGES)),
    div(
      { class: "viewer" },
      div(strong(viewer.tenant ?? viewer.role), span(viewer.member ?? (viewer.name && `Key: ${viewer.name}`))),
      button({ onclick: signOut }, "Sign out"),
    ),
  );
}

function notFound() {
  return page("Not found", {}, empty("There is no such page.", a({ href: "#/calendar" }, "Go to the calendar")));
}

async function signOut() {
  try {
    await api.delete("/sign-in");
    await start();
  } catch (error) {
    toast(`You are still signed in. ${error.message}`);
  }
}

function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

onSignedOut((code) => viewer.role && start(code === "expired_api_key" ? EXPIRED : ENDED));
tabs.onmessage = ({ data: key }) => key !== viewer.key && start();
addEventListener("hashchange", route);
start();
