fn main() -> std::process::ExitCode {
    outfall::cli::main()
}
