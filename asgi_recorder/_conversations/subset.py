from asgi_recorder._conversations.steps import steps_among as steps_among
