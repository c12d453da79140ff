fn main() -> std::process::ExitCode {
    company_worker::cli::main()
}
