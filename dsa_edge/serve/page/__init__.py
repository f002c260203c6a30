"""The status page's files."""

PAGE_FILES = {  # each one's name and media type, by its path
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in ("page.js", "common.js", "conversation.js", "readings.js")},
}
