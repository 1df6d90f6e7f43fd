// Holds who is signed in. This only decides what is offered: the API decides what is allowed.

export const viewer = {
  role: null,
  tenant: null,
  key: null,
  name: null,
  isRestricted: false,
  mayChange: false,
  mayMakeKeys: false,
  mayBook: false,
  member: null,
  seesAll: false,
  actsAs: null,

  set(caller) {
    for (const part of ["role", "tenant", "key", "name", "member"]) this[part] = caller?.[part] ?? null;
    this.isRestricted = Boolean(caller?.restricted);
    this.mayChange = Boolean(caller?.may_change);
    this.mayMakeKeys = Boolean(caller?.may_make_keys);
    this.mayBook = Boolean(caller?.may_book);
    this.seesAll = Boolean(caller?.sees_all);
    this.actsAs = caller?.acts_as;
  },
  get isStaff() {
    return this.role !== "tenant";
  },
  /** A read-only server refuses an operator's changes too, so there an operator is offered what a reader is. */
  get isOperator() {
    return this.role === "operator" && this.mayChange;
  },
  /** Tells whether the viewer may change a booking, key or feed that belongs to these keys. */
  mayActOn(ownerKeys) {
    return this.mayChange && (!this.isRestricted || ownerKeys.includes(this.actsAs));
  },
};
