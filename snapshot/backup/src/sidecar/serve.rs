//! `/healthz` and `/metrics`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Shared;

/// With [`PATIENCE`], keeps idle clients from using up the descriptors that snapshots need.
const MOST_CLIENTS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let places = Arc::new(Semaphore::new(MOST_CLIENTS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let shared = shared.clone();
        let service = hyper::service::service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &shared)))
        });
        tokio::spawn(async move {
            let connection =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
            let _ = timeout(PATIENCE, connection).await;
            drop(place);
        });
    }
}

fn answer(path: &str, shared: &Shared) -> Response<String> {
    let (status, schedule, now) = (shared.status().clone(), &shared.settings.schedule, shared.now());
    let plain = "text/plain; charset=utf-8";
    let (code, kind, body) = match path {
        "/healthz" => match status.complaints(schedule, now) {
            none if none.is_empty() => (StatusCode::OK, plain, "ok\n".to_owned()),
            some => (StatusCode::SERVICE_UNAVAILABLE, plain, some.join("\n") + "\n"),
        },
        "/metrics" => {
            let facts = shared.settings.own.as_ref().and_then(|own| own.facts());
            let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            (StatusCode::OK, kind, status.metrics(schedule, facts.as_ref(), now))
        }
        _ => (StatusCode::NOT_FOUND, plain, "There are /healthz and /metrics.\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}
