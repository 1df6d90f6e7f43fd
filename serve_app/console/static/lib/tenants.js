// Lists the tenants that can be given something new.

import { api } from "./api.js";

export async function openTenants() {
  return (await api.list("/tenants")).filter(({ archived_at }) => !archived_at).map(({ name }) => name);
}
