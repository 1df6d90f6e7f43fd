// oidc-provider on loopback, with no login form: the browser posts a person's claims, or nothing to refuse.
// A claim `fault` holds what is then to be wrong with their ID token.

import { generateKeyPairSync, sign } from "node:crypto";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import Provider from "oidc-provider";

const [key, strangersKey] = [0, 1].map(() => generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey);
const people = new Map();
const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(issuer, {
  jwks: { keys: [key.export({ format: "jwk" })] },
  claims: { openid: ["sub"], email: ["email"], profile: ["groups"] },
  features: { devInteractions: { enabled: false }, registration: { enabled: true } },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => people.get(sub) }),
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const person = await json(context.req);
  let result = { error: "access_denied" };
  if (person.sub) {
    people.set(person.sub, person);
    const { params } = await provider.interactionDetails(context.req, context.res);
    const grant = new provider.Grant({ accountId: person.sub, clientId: params.client_id });
    grant.addOIDCScope(params.scope);
    result = { login: { accountId: person.sub }, consent: { grantId: await grant.save() } };
  }
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});

provider.use(async (context, next) => {
  await next();
  if (!context.body?.id_token) return;
  const [header, payload] = context.body.id_token.split(".");
  const claims = JSON.parse(Buffer.from(payload, "base64url"));
  const { fault } = people.get(claims.sub);
  if (!fault) return;
  const signed = `${header}.${Buffer.from(JSON.stringify({ ...claims, ...fault })).toString("base64url")}`;
  const signature = sign("sha256", Buffer.from(signed), fault.forged ? strangersKey : key);
  context.body.id_token = `${signed}.${signature.toString("base64url")}`;
});

server.on("request", provider.callback());
console.log(issuer);
