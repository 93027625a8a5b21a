"""Why a subject refuses a read or an edit."""

from toylab.errors import NotMeasurable, UserError


class BadRequest(UserError, ValueError):
    """A read or an edit that does not fit the model or the examples."""


class Unreachable(BadRequest, NotMeasurable):
    """A read or an edit that reaches no token, or names a site that the model lacks. A study skips that part."""


class NotFinite(BadRequest, NotMeasurable):
    """The model gives NaN, so no token can be chosen. A study skips that part."""
