//! One OpenTelemetry span for each round-trip, made from its record. The attributes are listed in `docs/metrics.md`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};

use super::{Outcome, RoundTrip};

/// How long a stopping proxy waits for the collector.
const LAST_EXPORT_WAIT: Duration = Duration::from_millis(500);
/// Pairs of a substring of an upstream's address and the provider's name in OpenTelemetry's conventions.
const PROVIDERS: [(&str, &str); 9] = [
    ("api.openai.com", "openai"),
    ("api.anthropic.com", "anthropic"),
    (".azure.com", "azure.ai.openai"),
    ("bedrock", "aws.bedrock"),
    ("aiplatform", "gcp.vertex_ai"),
    ("generativelanguage", "gcp.gemini"),
    ("api.deepseek.com", "deepseek"),
    ("api.mistral.ai", "mistral_ai"),
    ("api.x.ai", "x_ai"),
];

/// The span exporter. Spans wait in a bounded queue for its own thread, so a dead collector delays no request.
pub struct Spans {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// The caller's trace context.
#[derive(Clone, Default)]
pub struct ParentSpan(Context);

/// An exporter that logs its first failure, so that a mistyped address is noticed.
#[derive(Debug)]
struct LoggingExporter {
    exporter: opentelemetry_otlp::SpanExporter,
    has_failed: AtomicBool,
}

impl SpanExporter for LoggingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let exported = self.exporter.export(batch).await;
        // The error is not logged, because it can quote the address and a token in it.
        if exported.is_err() && !self.has_failed.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "spans are being dropped, because the collector does not accept them; check the OTEL_EXPORTER_OTLP_* \
                 variables"
            );
        }
        exported
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

impl ParentSpan {
    pub fn of(headers: &HeaderMap) -> Self {
        let field = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let fields: HashMap<String, String> = ["traceparent", "tracestate"].into_iter().filter_map(field).collect();
        Self(TraceContextPropagator::new().extract(&fields))
    }
}

impl Spans {
    /// Starts exporting spans if the OpenTelemetry variables ask for traces. They may be meant for the harness, so a
    /// fault is only logged.
    pub fn from_environment() -> Option<Self> {
        let exporters = variable("OTEL_TRACES_EXPORTER");
        let is_wanted = exporters.map_or(otlp_setting("ENDPOINT").is_some(), |names| names.contains("otlp"));
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|value| value == "true") {
            return None;
        }
        Self::start().inspect_err(|error| tracing::warn!("no spans are exported: {error}")).ok()
    }

    fn start() -> anyhow::Result<Self> {
        anyhow::ensure!(
            otlp_setting("PROTOCOL").is_none_or(|protocol| protocol != "grpc"),
            "the OTLP protocol is set to grpc, but pleat supports only HTTP; set \
             OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, and \
             OTEL_EXPORTER_OTLP_TRACES_ENDPOINT to a URL such as http://localhost:4318/v1/traces"
        );
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
        let exporter = LoggingExporter { exporter, has_failed: AtomicBool::new(false) };
        let mut resource = Resource::builder();
        let attributes = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
        if variable("OTEL_SERVICE_NAME").is_none() && !attributes.contains("service.name") {
            resource = resource.with_service_name("pleat");
        }
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build();
        Ok(Self { tracer: provider.tracer("pleat"), provider })
    }

    pub fn record(&self, trip: &RoundTrip, parent: &ParentSpan) {
        let started = SystemTime::UNIX_EPOCH + Duration::from_millis(trip.at.unsigned_abs());
        let mut span = SpanBuilder::from_name(format!("{} {}", operation(trip), trip.model))
            .with_kind(SpanKind::Client)
            .with_start_time(started)
            .with_attributes(conventional_attributes(trip).chain(own_attributes(trip)))
            .start_with_context(&self.tracer, &parent.0);
        if trip.outcome != Outcome::Completed {
            span.set_status(Status::error(<&str>::from(trip.outcome)));
        }
        span.end_with_timestamp(started + Duration::from_millis(trip.latency_ms));
    }

    /// Sends the spans that are still queued.
    pub fn finish(&self) {
        let _ = self.provider.shutdown_with_timeout(LAST_EXPORT_WAIT);
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_ascii_lowercase()).filter(|value| !value.is_empty())
}

fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn operation(trip: &RoundTrip) -> &'static str {
    match &*trip.api {
        "embeddings" => "embeddings",
        "completions" => "text_completion",
        "gemini" => "generate_content",
        RoundTrip::UNMETERED_API => RoundTrip::UNMETERED_API,
        _ => "chat",
    }
}

fn conventional_attributes(trip: &RoundTrip) -> impl Iterator<Item = KeyValue> {
    let provider = PROVIDERS.iter().find(|(sign, _)| trip.upstream_address.contains(sign));
    let server = reqwest::Url::parse(&trip.upstream_address).ok();
    let error = match trip.outcome {
        Outcome::Completed => String::new(),
        Outcome::Error if trip.status >= 400 => trip.status.to_string(),
        other => <&str>::from(other).to_owned(),
    };
    [
        text("gen_ai.operation.name", operation(trip)),
        text("gen_ai.provider.name", provider.map_or(&trip.upstream, |(_, name)| name)),
        text("gen_ai.conversation.id", &trip.conversation),
        text("gen_ai.request.model", &trip.model),
        text("gen_ai.response.model", if trip.reply_model.is_empty() { &trip.model } else { &trip.reply_model }),
        text("gen_ai.response.id", trip.response_id.as_deref().unwrap_or_default()),
        count("gen_ai.usage.input_tokens", trip.usage.prompt()),
        count("gen_ai.usage.cache_read.input_tokens", trip.usage.cache_read),
        count("gen_ai.usage.cache_creation.input_tokens", trip.usage.cache_write),
        count("gen_ai.usage.output_tokens", trip.usage.output),
        server.as_ref().and_then(|url| text("server.address", url.host_str()?)),
        server.as_ref().and_then(|url| count("server.port", url.port_or_known_default()?.into())),
        count("http.response.status_code", trip.status.into()).filter(|_| trip.status != 0),
        text("session.id", trip.session.as_deref().unwrap_or_default()),
        text("error.type", &error),
    ]
    .into_iter()
    .flatten()
}

fn own_attributes(trip: &RoundTrip) -> impl Iterator<Item = KeyValue> {
    let sections =
        trip.sections.iter().map(|(section, tokens)| count(format!("pleat.section.{}", section.name()), tokens));
    [
        text("pleat.id", &trip.id),
        text("pleat.client", &trip.client),
        text("pleat.team", trip.team.as_deref().unwrap_or_default()),
        text("pleat.harness", &trip.harness),
        text("pleat.project", trip.project.as_deref().unwrap_or_default()),
        text("pleat.tag", trip.tag.as_deref().unwrap_or_default()),
        text("pleat.strategy", &trip.strategy),
        text("pleat.purpose", trip.purpose.into()),
        trip.kind.and_then(|kind| text("pleat.kind", kind.into())),
        trip.billing.and_then(|billing| text("pleat.billing", billing.into())),
        count("pleat.received_tokens", trip.received),
        trip.window.and_then(|window| count("pleat.window", window)),
        trip.cost.map(|cost| KeyValue::new("pleat.cost_usd", cost.usd())),
        trip.cost.map(|_| KeyValue::new("pleat.saved_usd", trip.saved.usd())),
        Some(KeyValue::new("pleat.estimated", trip.cost_is_estimated())),
        trip.cut.and_then(|cut| text("pleat.cut.reason", cut.reason.into())),
        trip.cut.and_then(|cut| count("pleat.cut.before", cut.before)),
        trip.cut.and_then(|cut| count("pleat.cut.after", cut.after)),
        text("pleat.cut.inherited_from", trip.inherited_cut.as_deref().unwrap_or_default()),
        trip.miss.and_then(|miss| text("pleat.miss.reason", miss.reason.into())),
    ]
    .into_iter()
    .chain(sections)
    .flatten()
}

fn text(key: &'static str, value: &str) -> Option<KeyValue> {
    (!value.is_empty()).then(|| KeyValue::new(key, value.to_owned()))
}

fn count(key: impl Into<opentelemetry::Key>, value: u64) -> Option<KeyValue> {
    i64::try_from(value).ok().map(|value| KeyValue::new(key, value))
}
