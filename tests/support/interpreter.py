"""Spares Triton's interpreter the half of its time that changes no result."""

from dataclasses import replace

from triton.runtime import interpreter


def hasten():
    # It works out every integer operation's overflow for an assertion that, without `debug`, it drops.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at each call of a device function. Once a launch and module will do.
    launch, call, patched = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(self, *arguments, **named):
        patched.clear()
        return launch(self, *arguments, **named)

    def call_patching_once(self, *arguments, **named):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **named)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **named)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_patching_once
