/// Request bodies are large and short-lived, and this allocator keeps their pages for the next one.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    pleat_proxy::Program::default().run()
}
