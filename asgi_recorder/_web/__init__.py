"""The feed over HTTP: routes, the access rule, the event stream and the dashboard."""
