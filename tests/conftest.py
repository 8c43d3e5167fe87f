# Before any test loads onnxruntime, so that its telemetry is off.
import lyapcert  # noqa: F401
