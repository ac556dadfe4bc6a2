// A client in Go, making the calls that `models.Plain` orders: `client go-sdk|mcp-go RUN`, where RUN is JSON.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"log"
	"net/http"
	"os"
	"sync"
	"time"
)

var run struct {
	Model, Transport, Token string
	Timeout                 int
	Clients                 []struct {
		URL    string
		Answer map[string]any
	}
}

// What the driver needs of a library's client.
type session interface {
	tools(ctx context.Context) ([]string, error)
	call(ctx context.Context, tool string, arguments any) (string, error)
	Close() error
}

var libraries = map[string]func(ctx context.Context, url string, answer map[string]any) (session, error){
	"go-sdk": connectSDK,
	"mcp-go": connectMcpGo,
}

// Adds the run's token to each request.
type bearer struct{}

func (bearer) RoundTrip(request *http.Request) (*http.Response, error) {
	if run.Token != "" {
		request = request.Clone(request.Context())
		request.Header.Set("Authorization", "Bearer "+run.Token)
	}
	return http.DefaultTransport.RoundTrip(request)
}

func check(err error) {
	if err != nil {
		log.Fatal("Error: ", err)
	}
}

// Each order is an id, a tool and its arguments.
func nextOrders(tools []string, results map[string]string) (orders [][3]any) {
	body, err := json.Marshal(map[string]any{"tools": tools, "results": results})
	check(err)
	response, err := http.Post(run.Model+"/turn", "application/json", bytes.NewReader(body))
	check(err)
	defer response.Body.Close()
	check(json.NewDecoder(response.Body).Decode(&orders))
	return orders
}

func call(ctx context.Context, client session, tool string, arguments any) string {
	if run.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(run.Timeout)*time.Second)
		defer cancel()
	}
	text, err := client.call(ctx, tool, arguments)
	if err != nil {
		return err.Error()
	}
	return text
}

func main() {
	check(json.Unmarshal([]byte(os.Args[2]), &run))
	ctx := context.Background()
	var clients []session
	var tools []string
	for _, each := range run.Clients {
		client, err := libraries[os.Args[1]](ctx, each.URL, each.Answer)
		check(err)
		tools, err = client.tools(ctx)
		check(err)
		clients = append(clients, client)
	}

	results := map[string]string{}
	for orders := nextOrders(tools, results); len(orders) > 0; orders = nextOrders(tools, results) {
		var calls sync.WaitGroup
		texts := make([]string, len(orders))
		for index, order := range orders {
			calls.Go(func() { texts[index] = call(ctx, clients[index%len(clients)], order[1].(string), order[2]) })
		}
		calls.Wait()
		for index, order := range orders {
			results[order[0].(string)] = texts[index]
		}
	}
	for _, client := range clients {
		check(client.Close())
	}
}
