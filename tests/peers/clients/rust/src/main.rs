//! rmcp's client, making the calls that `models.Plain` orders: `rust-client RUN`, where RUN is JSON.

use std::{collections::HashMap, error::Error, time::Duration};

use futures::future::join_all;
use rmcp::{
    ClientHandler, ErrorData, RoleClient,
    model::{
        CallToolRequest, CallToolRequestParams, ClientConfig, ElicitRequestParams, ElicitResult, ElicitationAction,
        JsonObject, ProtocolVersion, ServerResult,
    },
    service::{ClientLifecycleMode, ClientServiceExt, PeerRequestOptions, RequestContext, RunningService},
    transport::{StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig},
};
use serde_json::{Value, json};

type Client = RunningService<RoleClient, User>;
type Fallible<T> = Result<T, Box<dyn Error>>;

/// Fills `answer` into any form, unless that is null.
struct User {
    answer: Value,
}

impl ClientHandler for User {
    fn get_info(&self) -> ClientConfig {
        let mut config = ClientConfig::default();
        if !self.answer.is_null() {
            config.capabilities.elicitation = Some(Default::default());
        }
        config
    }

    async fn create_elicitation(
        &self,
        _: ElicitRequestParams,
        _: RequestContext<RoleClient>,
    ) -> Result<ElicitResult, ErrorData> {
        Ok(ElicitResult::new(ElicitationAction::Accept).with_content(self.answer.clone()))
    }
}

async fn connect(run: &Value, client: &Value) -> Fallible<Client> {
    let mut config = StreamableHttpClientTransportConfig::with_uri(client["url"].as_str().ok_or("no URL")?);
    if let Some(token) = run["token"].as_str() {
        config = config.auth_header(token);
    }
    let mode = ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::LATEST], legacy_version: None };
    let user = User { answer: client["answer"].clone() };
    Ok(user.serve_with_lifecycle(StreamableHttpClientTransport::from_config(config), mode).await?)
}

async fn call(run: &Value, client: &Client, tool: String, arguments: JsonObject) -> Fallible<String> {
    let request = CallToolRequest::new(CallToolRequestParams::new(tool).with_arguments(arguments));
    let mut options = PeerRequestOptions::no_options();
    options.timeout = run["timeout"].as_u64().map(Duration::from_secs);
    match client.send_request_with_option(request.into(), options).await?.await_response().await? {
        ServerResult::CallToolResult(result) => {
            let texts = result.content.iter().filter_map(|block| block.as_text());
            Ok(texts.map(|block| block.text.as_str()).collect::<Vec<_>>().join("\n"))
        }
        other => Err(format!("not a tool's result: {other:?}").into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Fallible<()> {
    let run: &Value = &serde_json::from_str(&std::env::args().nth(1).ok_or("no RUN")?)?;
    let (mut clients, mut tools) = (Vec::new(), Vec::new());
    for each in run["clients"].as_array().ok_or("no clients")? {
        let client = connect(run, each).await?;
        tools = client.list_all_tools().await?.into_iter().map(|tool| tool.name).collect();
        clients.push(client);
    }

    let (http, model) = (reqwest::Client::new(), format!("{}/turn", run["model"].as_str().ok_or("no model")?));
    let mut results = HashMap::new();
    loop {
        let turn = http.post(&model).json(&json!({"tools": tools, "results": results})).send().await?;
        let orders: Vec<(String, String, JsonObject)> = turn.json().await?;
        if orders.is_empty() {
            break;
        }
        let calls = orders.into_iter().zip(clients.iter().cycle()).map(async |((id, tool, arguments), client)| {
            (id, call(run, client, tool, arguments).await.unwrap_or_else(|error| error.to_string()))
        });
        results = join_all(calls).await.into_iter().collect();
    }
    for client in clients {
        client.cancel().await?;
    }
    Ok(())
}
