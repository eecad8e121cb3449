"""A program that already uses OpenTelemetry sends its spans to `tokenbook serve`.

Run it with OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4100.
"""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_tracer_provider
from pydantic_ai import Agent

traces = TracerProvider()
traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
set_tracer_provider(traces)
Agent.instrument_all()

print(Agent("openai-chat:gpt-5.4").run_sync("What is an accrual?").output)
