// Who is signed in. It only decides what is offered: the API decides what is allowed.

export const viewer = {
  role: null,
  tenant: null,
  key: null,
  name: null,

  set(caller) {
    for (const part of ["role", "tenant", "key", "name"]) this[part] = caller?.[part] ?? null;
  },
  get isStaff() {
    return this.role !== "tenant";
  },
  get isOperator() {
    return this.role === "operator";
  },
  get mayChange() {
    return this.role !== "reader";
  },
};
