use dsec_sdk::{Client, Command, ContainerArgs};

#[tokio::main(flavor = "current_thread")]
async fn main() -> dsec_sdk::Result<()> {
    let client = Client::from_env().await?;
    let sandbox = client.run_container(ContainerArgs::new("debian").memory_limit_mb(512)).await?;
    let output = sandbox.run(Command::shell("echo hello world")).await?;
    print!("{}", output.text());
    sandbox.stop().await
}
