"""Signs a browser in, with an API key or by OpenID Connect.

Start with `routes.py`. `oidc.py` talks to the identity provider. Either way ends by setting the cookie of
`serve_app.api.cookies`.
"""
