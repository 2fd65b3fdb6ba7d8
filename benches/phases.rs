//! `cargo bench --features bench --bench phases`
#![allow(clippy::unwrap_used)]

#[path = "../tests/proxy/support/agent.rs"]
#[allow(dead_code)]
mod agent;

use agent::{Agent, Api};
use bytes::Bytes;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use pleat_proxy::bench::{Phases, read_stream};

fn request(criterion: &mut Criterion) {
    let body = Bytes::from(Agent::after(Api::Chat, 150, 500).request().to_string());
    let warm = Phases::new(1 << 28);
    let cold = Phases::new(0);
    let viewed = warm.read(body.clone()).unwrap();
    let mut group = criterion.benchmark_group("request");
    group.throughput(Throughput::Bytes(body.len() as u64));
    group.bench_function("one hash, for comparison", |bencher| bencher.iter(|| blake3::hash(&body)));
    group.bench_function("recognise", |bencher| bencher.iter(|| warm.read(body.clone())));
    group.bench_function("view, cold", |bencher| bencher.iter(|| cold.read(body.clone())));
    group.bench_function("fold", |bencher| bencher.iter(|| viewed.fold()));
}

fn counting(criterion: &mut Criterion) {
    let phases = Phases::new(0);
    let mut group = criterion.benchmark_group("count");
    let texts = [
        ("words", agent::words(1, 30_000)),
        ("one letter, 1 MB", "a".repeat(1_000_000)),
        ("one letter, 10 MB", "a".repeat(10_000_000)),
    ];
    for (name, text) in texts {
        group.sample_size(10).throughput(Throughput::Bytes(text.len() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| phases.count(&text)));
    }
}

fn stream(criterion: &mut Criterion) {
    let events =
        "data: {\"id\":\"c\",\"model\":\"m\",\"choices\":[{\"index\":0,\"delta\":{\"content\":\"word\"}}]}\n\n"
            .repeat(1000);
    criterion.bench_function("read 1,000 events", |bencher| bencher.iter(|| read_stream(events.as_bytes())));
}

criterion_group!(phases, request, counting, stream);
criterion_main!(phases);
