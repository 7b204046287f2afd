"""The public `Ledger`."""

from tf_idp.privacy.ledger import Ledger

__all__ = ["Ledger"]
