"""The way of a call: arguments become a request, a request a cached plan, and the plan runs."""
