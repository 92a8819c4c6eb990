"""What Discord and a Teams workflow do with a post, after their documentation.

Discord: "Execute Webhook", "Execute Slack-Compatible Webhook" and "Allowed Mentions Object" in
discord/discord-api-docs. Teams: "Create Incoming Webhooks" and "Format cards in Teams" in
MicrosoftDocs/msteams-docs, and the Adaptive Cards schema.
"""

import json
import re
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit


class Outcome(NamedTuple):
    status: int
    shown: str | None = None
    """What the channel's readers see."""
    acts: bool = False
    """Whether a mention notifies, or some of the text is taken for markup."""


def discord(target, body):
    parts, post = urlsplit(target), json.loads(body)
    is_slack = parts.path.endswith("/slack")
    content = post.get("text" if is_slack else "content", "")
    if not content or len(content.encode("utf-16-le")) // 2 > 2000:
        return Outcome(400)
    may_mention = is_slack or post.get("allowed_mentions") != {"parse": []}
    mentions = may_mention and re.search(r"@everyone|@here|<[@!]", content)
    outside_code = re.sub(r"```.*?```", "", content, flags=re.DOTALL)
    markup = re.search(r"[*_~|`>#\[<:]", outside_code)
    waits = is_slack or parse_qs(parts.query).get("wait") == ["true"]
    return Outcome(200 if waits else 204, content, bool(mentions or markup))


def teams(target, body):
    if len(body) > 28_000:
        return Outcome(413)
    post, lines, acts = json.loads(body), [], False
    # The trigger accepts anything. The workflow then posts each card, and fails without any.
    for attachment in post.get("attachments", ()) if post.get("type") == "message" else ():
        card = attachment["content"]
        assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
        assert (card["type"], card["version"] >= "1.2") == ("AdaptiveCard", True)
        acts |= "entities" in card.get("msteams", {})
        for block in card["body"]:
            is_markdown = block["type"] != "RichTextBlock"
            text = block["text"] if is_markdown else "".join(r["text"] for r in block["inlines"])
            acts |= "{{" in text or bool(is_markdown and re.search(r"[*_\[]", text))
            lines.append(text)
    return Outcome(202, "\n".join(lines) or None, acts)
