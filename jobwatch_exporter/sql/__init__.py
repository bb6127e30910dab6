"""Access to the user's SQL database. Only `engines` and `transactions` import SQLAlchemy, which is optional."""
