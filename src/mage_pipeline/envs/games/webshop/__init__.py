"""WebShop in text, over the public files of princeton-nlp/WebShop (Yao et al., 2022) or a generated catalogue."""
